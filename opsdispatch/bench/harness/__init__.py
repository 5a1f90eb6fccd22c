"""Checking, timing and reporting on contenders, whatever they compute."""
