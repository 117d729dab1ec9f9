"""The host side of a call on any back end: arrays, checks of the arguments, and the disk cache."""
