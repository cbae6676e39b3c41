"""The one way to save: which worker writes, and when the others may go on. It knows no format."""
