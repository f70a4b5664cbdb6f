# Each file needs libraries that `make test` does not install, so it runs only when it is named: see recipes.mk.
collect_ignore_glob = ["test_*.py"]
