"""What each step computes.

- scheduler: Scheduler
- planner: Planner
- plan: StepPlan, Runner
- costs: Costs
"""
