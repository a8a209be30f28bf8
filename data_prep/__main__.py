"""`python -m data_prep` is the `prepare` command, as training and prediction run it."""

from data_prep.command import main

if __name__ == "__main__":
    # A run needs all of its videos, even as one task of an array over seeds.
    main(follow_slurm=False, for_a_run=True)
