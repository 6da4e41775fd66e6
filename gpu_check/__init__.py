"""`make gpu`: all the evidence that one machine can give. Without a GPU, a rehearsal on the CPU."""
