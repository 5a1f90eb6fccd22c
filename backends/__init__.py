"""The built-in backends. Each subpackage is a plugin and is found by its folder."""
