"""Finding and opening devices, and moving data and commands to them."""
