from toolmeter_sidecar.cli import main

main()
