"""What builds and follows beside a running engine, and the processes that host it."""
