-- `redis-quota sync` adds each charge to used. Any other change of a row is a plain UPDATE.
CREATE TABLE quota (
  user_id BIGINT NOT NULL,
  type BIGINT NOT NULL,
  total BIGINT NOT NULL,
  used BIGINT NOT NULL DEFAULT 0,
  PRIMARY KEY (user_id, type)
);

-- A payment's notification may arrive twice. The primary key deduplicates it.
CREATE TABLE top_ups (
  payment VARBINARY(255) PRIMARY KEY,
  user_id BIGINT NOT NULL,
  type BIGINT NOT NULL,
  amount BIGINT NOT NULL
);
