"""One file for each kind of Keras object that behaves differently on a replica."""
