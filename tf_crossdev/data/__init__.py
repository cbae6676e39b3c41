"""Which rows a replica gets, and which worker reads and decodes them. It knows no Keras."""
