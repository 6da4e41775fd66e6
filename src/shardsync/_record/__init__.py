"""The record of a job's steps: its format, and how it is written, read and drawn."""
