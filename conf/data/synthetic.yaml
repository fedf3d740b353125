# The paper's task: a run of one letter at a random place, under noise.
source: synthetic
seq_len: 65
