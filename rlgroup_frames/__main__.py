from rlgroup_frames._cli import main

main()
