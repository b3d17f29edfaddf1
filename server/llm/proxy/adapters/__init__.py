"""One adapter for each engine that can stand behind the proxy."""
