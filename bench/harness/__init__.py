"""The harness: it starts each engine in its own process, checks it, and measures it in turns."""
