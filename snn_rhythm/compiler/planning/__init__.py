"""From a graph to a plan: which calls share a kernel, and how the others run. A plan is checked before it serves."""
