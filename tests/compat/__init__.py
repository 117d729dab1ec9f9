"""Checks that programs written against release 1 keep working.

These tests use only the documented interface, and no file outside this folder. Add to them, but do not change one to
make it pass: a failure here is a break for users.

programs/NAME.mlir is a program as a user writes it, and NAME.npz holds its arguments and the results that release 1
gave. printed/ holds the same programs as release 1 printed them, with locations.
"""
