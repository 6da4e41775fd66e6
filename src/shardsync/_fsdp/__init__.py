"""The FSDP2 front end: when a parameter group reduces, on which streams, and into what."""
