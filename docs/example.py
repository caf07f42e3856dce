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

# Label noise moves SGD along the valley u v = 1. This follows it for a trillion steps.
noisy = mf.gradient_descent(lambda w, z: (w[0] * w[1] - 1 - z) ** 2 / 2)
valley = mf.Ensemble(noisy, mf.Independent(z=mf.Normal()), 1e-6, initial=[2, 0.5])
print("It has drifted to", valley.evolve(steps=[10**12]).w_mean.values)

# An echo canceller with 256 taps, on coloured input.
far_end = mf.Independent(u=mf.Normal(), y=mf.Normal()).filtered("u", a=[1, -0.8], name="v")
taps = far_end.delay_line("v", taps=256, name="x")
echo = mf.Ensemble(mf.rules.lms, taps, 1e-4, initial=np.zeros(256))
print("Almost every run diverges past", mf.analysis.stability_limit(echo, moment=0).item())
