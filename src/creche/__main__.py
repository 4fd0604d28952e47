from creche.cli import main

if __name__ == "__main__":  # `creche fuzz` starts its jobs by importing this
    main()
