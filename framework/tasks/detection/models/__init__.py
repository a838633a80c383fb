"""The detectors of transformers and torchvision, behind one interface."""
