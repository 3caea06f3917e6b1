"""Where models and data come from: the Hub, a local path, or the project itself."""
