import numpy as np

import masterflow as mf

spectrum = np.arange(1, 1001) ** -1.5  # the variances of 1,000 inputs
data = mf.Independent(x=mf.Normal(std=np.sqrt(spectrum)), y=mf.Normal(std=0.1))
sgd = mf.gradient_descent(lambda w, x, y: (y - w @ x) ** 2 / 2).minibatch(8).with_momentum(0.9)
model = mf.Ensemble(sgd, data, 0.05, initial=np.ones(1000))

print("It blows up past the learning rate", mf.analysis.stability_limit(model).item())
methods = [mf.ExactMoments(), mf.MonteCarlo(members=20, paths=3, seed=0)]
risk = {"risk": lambda w: spectrum @ w**2}
run = mf.compare(model.evolve, methods, steps=2000, observe=risk, keep=())
mf.plot.learning_curve(run, "risk", log_steps=True).figure.savefig("example.png")
