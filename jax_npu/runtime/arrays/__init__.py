"""What the plugin knows of an array: its handle, and the tag that makes it a weight."""
