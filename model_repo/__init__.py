"""What can be run: configs, host processes and the link to them, backends and examples."""
