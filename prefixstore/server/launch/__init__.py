"""Starting and stopping vLLM, and its command line."""
