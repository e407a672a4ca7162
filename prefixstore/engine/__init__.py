"""Each step's decisions, in vLLM's scheduler process. It needs neither torch nor vLLM."""
