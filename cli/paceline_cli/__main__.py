from paceline_cli.main import main

if __name__ == "__main__":  # the gateway's parsing process imports this module again
    main(prog_name="paceline")
