"""One model over several processes: tensor parallelism within a stage, and a pipeline of stages."""
