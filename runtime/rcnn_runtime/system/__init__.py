"""The file system and other services of the operating system."""
