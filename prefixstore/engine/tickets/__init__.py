"""Our own commands' requests: builds, and trials that report what the engine did."""
