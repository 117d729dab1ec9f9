"""The back ends, each of which runs programs on one kind of device."""
