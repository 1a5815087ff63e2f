"""The dashboard shows how the ranks stand at one moment."""
