data {
  int N;
  vector[3] centre;
  vector[N] y;
}
parameters {
  array[3] simplex[3] move;
  vector[3] loc;
  vector<lower=0>[3] scale;
}
model {
  matrix[3, 3] transition;
  matrix[3, N] fit;
  vector[3] belief = rep_vector(1.0 / 3, 3);
  vector[N] evidence;
  for (k in 1:3) {
    move[k] ~ dirichlet(1 + 5 * one_hot_vector(3, k));
    transition[:, k] = move[k];
    fit[k] = 1e-20 + exp(-0.5 * square((y' - loc[k]) / scale[k])) / (scale[k] * sqrt(2 * pi()));
  }
  loc ~ normal(centre, 0.7);
  scale ~ lognormal(0, 0.5);
  for (n in 1:N) {
    belief = transition * belief .* fit[:, n];
    evidence[n] = sum(belief);
    belief /= evidence[n];
  }
  target += sum(log(evidence));
}
