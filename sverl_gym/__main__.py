"""`python -m sverl_gym` is the `sverl` command."""

from sverl_gym.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
