from logprobe.cli import program

program()
