-- A dump of the tables that release 0.3.0 made and filled.
CREATE TABLE public.quota_accounts (
    account text NOT NULL COLLATE pg_catalog."C",
    raw_key text,
    life bigint NOT NULL,
    source text NOT NULL COLLATE pg_catalog."C",
    loaded bigint NOT NULL,
    remember bigint NOT NULL,
    idle bigint NOT NULL
);
CREATE TABLE public.quota_corrections (
    account text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    at timestamp(3) with time zone NOT NULL,
    grant_name text NOT NULL COLLATE pg_catalog."C",
    period bigint NOT NULL,
    total_before bigint,
    used_before bigint,
    total_after bigint NOT NULL,
    used_after bigint NOT NULL
);
CREATE TABLE public.quota_entries (
    account text NOT NULL COLLATE pg_catalog."C",
    kind text NOT NULL COLLATE pg_catalog."C",
    request_id text NOT NULL COLLATE pg_catalog."C",
    amount bigint NOT NULL,
    at timestamp(3) with time zone NOT NULL,
    parts jsonb NOT NULL,
    labels jsonb
);
CREATE TABLE public.quota_grants (
    account text NOT NULL COLLATE pg_catalog."C",
    grant_name text NOT NULL COLLATE pg_catalog."C",
    raw_name text,
    version bigint NOT NULL,
    total bigint NOT NULL,
    priority bigint NOT NULL,
    starts text,
    ends bigint,
    renews text,
    soft bigint NOT NULL,
    rollover bigint,
    carried bigint NOT NULL,
    period bigint NOT NULL,
    base bigint,
    stated_ms bigint NOT NULL
);
CREATE TABLE public.quota_lives (
    account text NOT NULL COLLATE pg_catalog."C",
    life bigint NOT NULL
);
CREATE TABLE public.quota_pruned (
    account text NOT NULL COLLATE pg_catalog."C",
    up_to_ms bigint NOT NULL
);
CREATE TABLE public.quota_runs (
    run bigint NOT NULL,
    commits bigint NOT NULL,
    seen bigint NOT NULL
);
CREATE TABLE public.quota_schema (
    version bigint NOT NULL
);
CREATE TABLE public.quota_shapes (
    shape text NOT NULL COLLATE pg_catalog."C",
    pattern text NOT NULL
);
CREATE TABLE public.quota_usage (
    account text NOT NULL COLLATE pg_catalog."C",
    grant_name text NOT NULL COLLATE pg_catalog."C",
    period bigint NOT NULL,
    used bigint NOT NULL
);
INSERT INTO public.quota_accounts VALUES ('ada', NULL, 8285347596565011191, '', 0, 3600, 0);
INSERT INTO public.quota_accounts VALUES ('bob', NULL, 8285347596565011195, '', 0, 3600, 0);
INSERT INTO public.quota_accounts VALUES ('eve', NULL, 8285347596565011199, '', 0, 3600, 0);
INSERT INTO public.quota_entries VALUES ('ada', 'charge', 'a', 1200, '2027-01-10 10:58:39.389+00', '[["plan", 1700000000, 1000], ["pack", 0, 200]]', NULL);
INSERT INTO public.quota_entries VALUES ('bob', 'charge', 'a', 1200, '2027-01-10 10:58:39.389+00', '[["plan", 1700000000, 1000], ["pack", 0, 200]]', NULL);
INSERT INTO public.quota_entries VALUES ('eve', 'charge', 'a', 1200, '2027-01-10 10:58:39.389+00', '[["plan", 1700000000, 1000], ["pack", 0, 200]]', NULL);
INSERT INTO public.quota_grants VALUES ('ada', 'pack', NULL, 0, 5000, 0, NULL, NULL, NULL, 0, NULL, 0, 0, 100, 1799578719388);
INSERT INTO public.quota_grants VALUES ('ada', 'plan', NULL, 0, 1000, 0, '2023-11-14T22:13:20+00:00', NULL, '1200 MONTH', 0, NULL, 0, 1700000000, 0, 1799578719388);
INSERT INTO public.quota_grants VALUES ('bob', 'pack', NULL, 0, 5000, 0, NULL, NULL, NULL, 0, NULL, 0, 0, 100, 1799578719389);
INSERT INTO public.quota_grants VALUES ('bob', 'plan', NULL, 0, 1000, 0, '2023-11-14T22:13:20+00:00', NULL, '1200 MONTH', 0, NULL, 0, 1700000000, 0, 1799578719389);
INSERT INTO public.quota_grants VALUES ('eve', 'pack', NULL, 0, 5000, 0, NULL, NULL, NULL, 0, NULL, 0, 0, 100, 1799578719389);
INSERT INTO public.quota_grants VALUES ('eve', 'plan', NULL, 0, 1000, 0, '2023-11-14T22:13:20+00:00', NULL, '1200 MONTH', 0, NULL, 0, 1700000000, 0, 1799578719389);
INSERT INTO public.quota_lives VALUES ('ada', 8285347596565011191);
INSERT INTO public.quota_lives VALUES ('bob', 8285347596565011195);
INSERT INTO public.quota_lives VALUES ('eve', 8285347596565011199);
INSERT INTO public.quota_runs VALUES (6705489324496843081, 1, 0);
INSERT INTO public.quota_schema VALUES (2);
INSERT INTO public.quota_usage VALUES ('ada', 'pack', 0, 200);
INSERT INTO public.quota_usage VALUES ('ada', 'plan', 1700000000, 1000);
INSERT INTO public.quota_usage VALUES ('bob', 'pack', 0, 200);
INSERT INTO public.quota_usage VALUES ('bob', 'plan', 1700000000, 1000);
INSERT INTO public.quota_usage VALUES ('eve', 'pack', 0, 200);
INSERT INTO public.quota_usage VALUES ('eve', 'plan', 1700000000, 1000);
ALTER TABLE ONLY public.quota_accounts
    ADD CONSTRAINT quota_accounts_pkey PRIMARY KEY (account);
ALTER TABLE ONLY public.quota_corrections
    ADD CONSTRAINT quota_corrections_pkey PRIMARY KEY (account, id);
ALTER TABLE ONLY public.quota_entries
    ADD CONSTRAINT quota_entries_pkey PRIMARY KEY (account, request_id, kind, amount);
ALTER TABLE ONLY public.quota_grants
    ADD CONSTRAINT quota_grants_pkey PRIMARY KEY (account, grant_name);
ALTER TABLE ONLY public.quota_lives
    ADD CONSTRAINT quota_lives_pkey PRIMARY KEY (account, life);
ALTER TABLE ONLY public.quota_pruned
    ADD CONSTRAINT quota_pruned_pkey PRIMARY KEY (account);
ALTER TABLE ONLY public.quota_runs
    ADD CONSTRAINT quota_runs_pkey PRIMARY KEY (run);
ALTER TABLE ONLY public.quota_schema
    ADD CONSTRAINT quota_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.quota_shapes
    ADD CONSTRAINT quota_shapes_pkey PRIMARY KEY (shape);
ALTER TABLE ONLY public.quota_usage
    ADD CONSTRAINT quota_usage_pkey PRIMARY KEY (account, grant_name, period);
