.PHONY: tour bench-planner bench-planner-gpu

tour: $(INSTALLED) ## Train all four stages and write a report; ARGS="--recipe gpt" adds meshes
	$(BIN)/minitrain tour $(ARGS)

bench-planner: $(INSTALLED) ## Check the planner against real runs; as root, its step time too
	$(BIN)/python -m benchmarks.planner $(ARGS)

bench-planner-gpu: $(INSTALLED) ## Score plan --gpu on published runs, and fit its constants again
	$(BIN)/python -m benchmarks.planner_published
