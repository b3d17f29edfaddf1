"""What a command needs from the operating system: signals, limits and the terminal."""
