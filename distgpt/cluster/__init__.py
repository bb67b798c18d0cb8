"""Training on several machines. Each runs one process, a rank, and MPI moves the bytes between them."""
