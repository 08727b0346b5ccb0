"""Residual image classifiers, in place of fb.resnet.torch."""
