"""Caffe's prototxt: its schema, its nets and their older syntaxes."""
