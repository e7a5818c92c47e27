"""The paper's tasks: for each, a module, and its presets in `<task>.yaml`."""
