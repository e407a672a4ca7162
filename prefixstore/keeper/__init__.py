"""What builds, follows and learns beside a running engine, and the processes that host it."""
