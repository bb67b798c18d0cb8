"""What differs between Linux, macOS and Windows: cores, memory, signals and durable files."""
