"""The middleware's public name, which `config --args` prints."""
