import masterflow as mf

lms = mf.rule(lambda w, x, y: (y - w * x) * x)  # w += gain * this
data = mf.Independent(x=mf.Normal(std=2), e=mf.Normal()).derive(y=lambda x, e: x + e)
model = mf.Ensemble(lms, data, 0.02, initial=0.0)

methods = [mf.MonteCarlo(members=10_000, seed=0), mf.PerturbativeOU(order=2), mf.FluidLimit()]
run = mf.compare(model.evolve, methods, steps=60, observe={"error": lambda w: (w - 1) ** 2})
print(run.error_mean.sel(step=60).to_pandas())
mf.plot.learning_curve(run, "error").figure.savefig("example.png")
