"""What our processes tell each other: orders, messages, the socket and the `run` folder."""
