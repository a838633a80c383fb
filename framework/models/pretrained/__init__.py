"""What a pretrained checkpoint says about its inputs and outputs, read from its own library.

A component with a static `checkpoint_decides` gives {name, needs, arguments}. A run records that, and keeps to it.
"""
