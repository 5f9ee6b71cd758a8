"""Drivers that run other projects' unedited code on the drop-ins, from a checkout of each."""
