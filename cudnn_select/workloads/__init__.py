"""Lists of convolutions: built in, read from files, or recorded from a running program."""
