from paceline_cli.main import main

main(prog_name="paceline")
