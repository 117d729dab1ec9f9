// kernel.plugin. The plug-in defines `kernel`, and plugin.py what it receives.

fn work(group: u32, thread: u32) { kernel(plugin_args(), group, thread); }
